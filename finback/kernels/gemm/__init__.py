"""Dense matrix multiplication, and the device code that the experts share."""
