# What qualify compiles and exports. It verifies these too, unless it is given a spec.
optimizer: rowwise_adagrad
enable_async_update: [false, true]
dims: [1, 7, 16, 32, 37, 64, 128]
