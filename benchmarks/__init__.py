"""The benchmarks, whose figures are in docs/benchmarks.md.

Each shortcut in the code is there for a measured gain. Below is the time of an `add` with one turned off,
over the time as it is: the median of 7 to 31 alternating rounds. Two runs of the same code differ by 3%.

3.70  small files go to a worker in batches (1,000 small models)
2.17  a worker reuses a graph (1,000 small models)
1.39  one commit at a time goes into a folder (1,000 small models)
1.07  a receipt does not read the new version back (1,000 small models)
1.17  a source under 1 MiB is stored without a thread (ONNX's node cases)
1.51  the first workers are forked before the command has loaded (magika)
1.06  the second of them loads only when it is needed (magika)
1.10  a bundle's parts go to several workers (four models of the zoo as one bundle)
1.34  large tensors are written past the page cache (the zoo)
1.21  they are read back past it too (4 GiB under a new name, uncached)
1.07  a compressed tensor is flushed as it is written (the zoo, with `--compress`)
1.22  a second thread takes a file's digest (one tensor of 3 GiB, on tmpfs)
1.42  a thread reads ahead of a write (one tensor of 3 GiB, on tmpfs)
1.23  a thread reads ahead of a write (`export --original` of 4 GiB)

Keeping the last long records makes a second `Registry.open` of 20,000 weights take 0.6 ms instead of 29.
Aligning a tiny file's recipe with its weights shrinks each of the small models from 7,346 to 6,330 bytes.
"""
