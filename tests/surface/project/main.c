/* Three models in one program. It returns the number of wrong values. */
#include "digits.h"
#include "digits_selftest.h"
#include "keywords.h"
#include "keywords_selftest.h"
#include "stream.h"
#include "stream_selftest.h"

static union {
    uint64_t alignment;
    uint8_t digits[DIGITS_ARENA_BYTES], keywords[KEYWORDS_ARENA_BYTES], stream[STREAM_ARENA_BYTES];
} arena;
static uint64_t state[(STREAM_STATE_BYTES + 7) / 8];

int main(void) {
    int wrong = keywords_selftest(&arena, 0) + stream_selftest(&arena, state);
#ifndef QUICK
    wrong += digits_selftest(&arena, 0);
#endif
    float reading[STREAM_INPUT0_SIZE] = {0, 0, 1}, scores[STREAM_OUTPUT0_SIZE];
    for (int step = 0; step < 20; step++) {
        stream_quantize_input0(reading, stream_input0(&arena));
        stream_run(&arena, state, stream_input0(&arena), stream_output0(&arena));
    }
    stream_dequantize_output0(stream_output0(&arena), scores);
    int resting = scores[0] > 0.9f && scores[0] <= 1.01f;
    return wrong + !resting;
}
