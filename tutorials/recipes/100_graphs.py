"""
Graphs: one large graph
=======================

A batch of graphs is one large graph whose parts do not touch. Each sample is a dict
with ``"nodes"`` of shape ``[N, features]``, ``"edges"`` of shape ``[2, E]`` (the source
nodes, then the target nodes) and a ``"label"``. Each graph's edge indices are shifted
by the number of nodes before it.
"""

import torch
from torch.utils.data import default_collate


def collate_graphs(samples):
    nodes = [torch.as_tensor(sample["nodes"]) for sample in samples]
    edges, start = [], 0
    for i, sample in enumerate(samples):
        ends = torch.as_tensor(sample["edges"], dtype=torch.int64)
        ends = ends if ends.numel() else ends.reshape(2, 0)
        if ends.shape[:-1] != (2,) or ((ends < 0) | (ends >= len(nodes[i]))).any():
            raise ValueError(f"Sample {i} needs [2, E] edges between its own nodes.")
        edges.append(ends + start)
        start += len(nodes[i])
    return {
        # A graph without nodes has no say in the dtype.
        "nodes": torch.cat([each for each in nodes if len(each)] or nodes),
        "edges": torch.cat(edges, dim=1),
        "graph": torch.repeat_interleave(torch.tensor([len(each) for each in nodes])),
        "labels": default_collate([sample["label"] for sample in samples]),
    }


# %%
# Samples in, batch out
# ---------------------
# ``graph`` says which graph each node belongs to. Node 2 of the first graph has no
# edge, and the second graph has none at all. In the picture, each column is an edge.

from torch.utils.data import DataLoader

from loaderlab import plots
from loaderlab.collate import Collate, Concat

torch.manual_seed(0)
samples = [
    {"nodes": torch.rand(3, 4), "edges": [[0, 1], [1, 0]], "label": 0},
    {"nodes": torch.rand(1, 4), "edges": [[], []], "label": 1},
    {"nodes": torch.rand(3, 4), "edges": [[0, 1, 2], [1, 2, 0]], "label": 1},
]
(batch,) = DataLoader(samples, batch_size=3, collate_fn=collate_graphs)
plots.grid(
    {
        "edges of sample 0": samples[0]["edges"],
        "edges of sample 2": samples[2]["edges"],
        "edges of the batch": batch["edges"],
    },
    title="How are the edge indices shifted?",
)
print("graph:", batch["graph"].tolist())

assert batch["edges"].tolist() == [[0, 1, 4, 5, 6], [1, 0, 5, 6, 4]]

# %%
# The same result as one by one
# -----------------------------
# One round of message passing, in which each node adds up its neighbours, and then a
# sum over each graph.


def pass_messages(nodes, edges):
    source, target = torch.as_tensor(edges, dtype=torch.int64)
    return nodes.index_add(0, target, nodes[source]).tanh()


def per_graph(nodes):
    return torch.zeros(len(batch["labels"]), 4).index_add(0, batch["graph"], nodes)


together = per_graph(pass_messages(batch["nodes"], batch["edges"]))
alone = torch.stack([pass_messages(s["nodes"], s["edges"]).sum(dim=0) for s in samples])

assert torch.allclose(together, alone, atol=1e-5)

# %%
# The trap
# --------
# Edges that are joined without the shift all point into the first graph. Every index is
# valid, so nothing fails. Shift by the number of nodes, not by the largest index in the
# edges, which misses nodes that have no edge.

unshifted = torch.cat([torch.tensor(s["edges"]).long() for s in samples], dim=1)
error = (per_graph(pass_messages(batch["nodes"], unshifted)) - alone).abs().max()
print(f"largest error without the shift: {error:.2f}")

assert error > 0.01

# %%
# With ``Collate``
# ----------------
# A rule sees one field, and the shift needs two. So join first and shift afterwards.
# ``Concat`` joins on dimension 0, so it gets the edges as ``[E, 2]``.

as_pairs = [{**s, "edges": torch.tensor(s["edges"]).T} for s in samples]
collate = Collate({"nodes": Concat(), "edges": Concat()})
nodes, edges, labels = collate(as_pairs).values()
shift = nodes.offsets[:-1].repeat_interleave(edges.offsets.diff())

assert torch.equal(edges.data.T + shift, batch["edges"])

plots.show()
