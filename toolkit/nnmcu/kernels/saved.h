/* Saved weights are a header, the float32 values, and the CRC-32 of both. All is little-endian. */
enum { NN_SAVED_VERSION_AT = 4, NN_SAVED_MODEL_AT = 8, NN_SAVED_VALUES_AT = 20, NN_SAVED_CRC = 4 };

static int nn_saved_equal(const uint8_t *a, const uint8_t *b, uint32_t bytes) {
    while (bytes--)
        if (*a++ != *b++) return 0;
    return 1;
}

static uint32_t nn_saved_crc(const uint8_t *byte, uint32_t bytes) {
    uint32_t crc = 0xFFFFFFFFu;
    while (bytes--) {
        crc ^= *byte++;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320u & (0u - (crc & 1)));
    }
    return ~crc;
}

static void nn_saved_write(uint8_t *saved, const uint8_t *header, const void *weights,
                           uint32_t bytes) {
    nn_move(saved, header, NN_SAVED_VALUES_AT);
    nn_move(saved + NN_SAVED_VALUES_AT, weights, (int)bytes);
    uint32_t crc = nn_saved_crc(saved, NN_SAVED_VALUES_AT + bytes);
    for (uint32_t n = 0; n < NN_SAVED_CRC; n++)
        saved[NN_SAVED_VALUES_AT + bytes + n] = (uint8_t)(crc >> 8 * n);
}

/* The number of the first fault, as the model's header names them, or 0. */
static int nn_saved_check(const uint8_t *saved, uint32_t saved_bytes, const uint8_t *header,
                          uint32_t bytes) {
    const uint32_t whole = NN_SAVED_VALUES_AT + bytes + NN_SAVED_CRC;
    if (saved_bytes < NN_SAVED_VALUES_AT) return 1;
    if (!nn_saved_equal(saved, header, NN_SAVED_VERSION_AT)) return 1;
    if (!nn_saved_equal(saved, header, NN_SAVED_MODEL_AT)) return 2;
    if (!nn_saved_equal(saved, header, NN_SAVED_VALUES_AT)) return 3;
    /* Any bytes that end in their own CRC have this one. */
    return saved_bytes >= whole && nn_saved_crc(saved, whole) == 0x2144DF1Cu ? 0 : 4;
}
