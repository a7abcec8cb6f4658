# tbegen bench kv_step: key-value tables in DRAM, with all rows present, beside dense ones.
workloads: zipf
