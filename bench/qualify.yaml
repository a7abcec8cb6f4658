# tbegen qualify: the standard spec and the short benchmark, under the current torch and this one.
torch: 2.14.1
packages: numpy
