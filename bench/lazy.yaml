# tbegen bench tbe: a step through the lazy gradient, alone and with clipping, beside the fused one.
workloads: [uniform, zipf]
contenders: [tbegen, unfused, clipped]
