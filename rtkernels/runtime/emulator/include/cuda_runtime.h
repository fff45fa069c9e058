// What a kernel needs of this header is in device.h.
