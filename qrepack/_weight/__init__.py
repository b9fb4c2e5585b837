"""What a quantized weight is: its scheme, its layouts, and the kernels that repack, quantize and dequantize it."""
