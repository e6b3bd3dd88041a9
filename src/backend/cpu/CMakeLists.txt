temper_layer(cpu . USES temper_backend hwy::hwy)
