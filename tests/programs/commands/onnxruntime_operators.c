// A library of custom operators for ONNX Runtime, which only says that it was loaded.
#include <stdio.h>

void *RegisterCustomOps(void) {
    puts("registered");
    return NULL;
}
