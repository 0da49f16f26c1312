// Each line lists words and phrases that people use for one idea. A search for one of them also
// finds the others. Word endings, case, hyphens and underscores do not matter.
// biome-ignore lint/correctness/noUnusedVariables: words.js uses it.
const SYNONYMS = `
dataloader, data loader, loader
dataset, data set
num_workers, number of workers, how many workers, worker count, n_workers, nworkers, more workers
worker, subprocess, child process, multiprocess, multi process
batch, minibatch, mini batch
batch_size, batchsize
collate_fn, collate, collator, collation
pin_memory, pinned, pinning, page locked
prefetch, preload, pre fetch, load ahead, read ahead
persistent_workers, keep workers, workers alive, reuse workers
drop_last, last batch, incomplete batch, final batch, partial batch, smaller batch, not divisible
IterableDataset, iterable style, stream
start method, multiprocessing_context, spawn, forkserver, Windows, win10, win11, macos, mac, osx
filename, file name, image path, file path
macos, mac, osx, macbook, apple silicon
notebook, jupyter, colab, ipython, kaggle
hang, freeze, frozen, stuck, deadlock, blocked, never ends, forever, unresponsive
crash, die, died, killed, segfault, segmentation fault
slow, slower, slowdown, bottleneck, takes long, too long, speed, speedup, faster, throughput, performance
pause, delay, stall, lag
profile, profiler, measure, timing, benchmark
memory, ram, oom
leak, grow, keeps increasing, keeps rising, blows up
shared memory, shm
too large, too big, huge, larger than memory, bigger than memory, fit in memory, fit in ram, fit into memory, out of core, massive, very large
memory map, memmap, mmap
gpu, cuda, accelerator, device
utilization, utilisation, gpu usage, idle, starved, fed
ddp, distributed, multi gpu, multiple gpus, several gpus, multi node, rank, torchrun
reproducible, reproduce, deterministic, repeatable, same order, same result, seed
random, rng
shuffle, reshuffle, random order, permutation, randomize
duplicate, repeated, twice, identical
augmentation, augment, transform, preprocess, pre process
imbalanced, unbalanced, balance, class weight, oversample, undersample, upsample, minority, rare class, skewed, long tail
variable length, different length, varying length, unequal length, uneven length, ragged, jagged, different duration
different size, variable size, varying size, different shape, variable shape, different resolution, different dimension, any size
bucket, similar length, group by length, sort by length
validation, val, valid set, evaluation, eval, test set, holdout
split, partition, divide
k fold, kfold, cross validation
subset, part of the dataset, fraction, portion, subsample
combine, concatenate, concat, merge, mix, two datasets, multiple datasets, several datasets, interleave
two loaders, two dataloaders, zip dataloaders, zip loaders, multiple dataloaders, several loaders, multiple loaders
simultaneously, same time, together
endless, infinite, cycle, indefinitely
resume, skip batches, fast forward, checkpoint, restart, continue training, state_dict, mid epoch
cache, memoize, keep in memory, into memory, into ram, to ram, in ram
corrupt, broken, unreadable, bad sample, bad file, bad image, invalid sample, failed
skip, ignore, filter, leave out, discard
image, picture, photo, jpeg, jpg, png
folder, directory
audio, waveform, speech, sound, wav, spectrogram
text, sentence, nlp, token
box, bbox, bounding, detection, rcnn, yolo, coco
landmark, keypoint
graph, gnn
lstm, rnn, gru, recurrent
seq2seq, translation, encoder decoder, source and target
time series, timeseries, forecast, temporal
window, sliding, rolling, lookback
table, tabular, dataframe, pandas, csv
hdf5, h5py, h5, hdf
opencv, cv2
hugging face, huggingface, hf
numpy, np, ndarray, npy
dict, dictionary
packing, no padding, without padding, flash attention, varlen
worker id, get_worker_info, worker_info, which worker
cpu, core, processor
visualize, visualise, plot, display, imshow
s3, gcs, cloud, remote, network storage, nfs
mean and std, standard deviation, normalize, normalise
string, str
float64, double
pickle, serialize, picklable
subclass, inherit, override, extend
custom, own
from scratch, build your own, reimplement, internals, under the hood
one batch, single batch, first batch, peek
choose, optimal, best, recommended, ideal, guideline, rule of thumb
beginner, basics, getting started, introduction, tutorial, first loader
index, indices, idx, indexes
len, length
exception, error
step, iteration
number of batches, how many batches, batch count, steps per epoch, iterations per epoch, len loader, len dataloader
non_blocking, asynchronous, async, host to device, cpu to gpu, copy to the gpu
average, mean
wrong, incorrect, bug, mistake
io, disk, ssd, hdd, file system, filesystem
change, update, modify, mutate
iterate, enumerate, loop over, for loop
yield, generator function, python generator, __iter__
subscriptable, by index, random access, specific batch, nth batch
label, target, ground truth
metric, accuracy, score
large, big
small, tiny
shard, sharding, split across, divide between
end of epoch, exhausted, runs out, StopIteration
lazy, on the fly, on demand
start, begin, startup
several, multiple
max tokens, token budget, tokens per batch, dynamic batch size, dynamic batching
io bound, storage bound, waiting for storage, slow storage
specify order, custom order, own order, fixed order, sampler
`;
