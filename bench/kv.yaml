# tbegen bench kv: random rows among four million, on one thread.
stores: [dram, unordered_map]
key_space: 4_000_000
dim: 128
threads: 1
