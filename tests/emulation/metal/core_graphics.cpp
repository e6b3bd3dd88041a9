// Stands in for CoreGraphics, which has only to be loaded: see MTLCreateSystemDefaultDevice.
