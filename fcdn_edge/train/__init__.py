"""Train FC-DenseNets. Only this package and the PyTorch checkpoint reader require PyTorch."""
