# tbegen bench sharders: a TorchRec step on 2 ranks, with our sharder and with TorchRec's own.
workloads: zipf
ranks: 2
plans: [table_wise, row_wise]
