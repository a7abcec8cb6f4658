# What qualify times, unless it is given benchmarks.
contenders: tbegen
max_rows: 200_000
