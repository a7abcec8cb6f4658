# tbegen bench cache: `zipf` at a 64th of its rows and batch, counted in the emulator.
workloads: zipf
max_rows: 15_625
max_batch_size: 32
backend: cuda-emulator
warmup: 20
batches: 6
shares: 0.1
