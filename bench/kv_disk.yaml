# tbegen bench kv_disk: a RocksDB table four times its memory budget, in step and in the background.
rounds: 1
