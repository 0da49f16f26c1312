"""How the user's code is run and observed. The files one level up say what to look for.

``check`` starts one *host*, which runs none of the user's code and so can always keep the
deadline. For each probe the host starts a *session*: a *leader* process with a private copy of
the loader, which stands for the user's main process, and real ``DataLoader`` workers under it
if the probe asks for them. The probe's *job* runs in those workers, or else in the leader.

Everything comes back through files in one temporary folder. Unlike a pipe, a file never blocks,
needs no handing over under spawn, and keeps what a process wrote before it was killed.
"""
