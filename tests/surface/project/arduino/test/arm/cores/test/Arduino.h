#pragma once
#include <string.h>

struct SerialPort {
    bool passed;
    void begin(long) {}
    void println(const char *text) { passed = strcmp(text, "self-test passed") == 0; }
    void println(float) {}
};
extern SerialPort Serial;
void setup();
void loop();
