# tbegen bench build: a rebuild after an edit, beside the compiler on torch/extension.h alone.
repeats: 2
