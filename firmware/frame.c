#include "frame.h"
#include "hal.h"

enum { END = 0xC0, ESCAPE = 0xDB, ESCAPED_END = 0xDC, ESCAPED_ESCAPE = 0xDD };

#define CRC_RESIDUE 0x2144DF1Cu /* the CRC of any message that ends in its own CRC */

static uint32_t crc32(uint32_t crc, const uint8_t *data, uint32_t bytes) {
    crc = ~crc;
    while (bytes--) {
        crc ^= *data++;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (0xEDB88320u & -(crc & 1));
    }
    return ~crc;
}

static uint8_t next_byte(void) {
    int byte;
    while ((byte = hal_receive()) < 0) {}
    return (uint8_t)byte;
}

uint32_t frame_receive(uint8_t *message, uint32_t capacity) {
    for (;;) {
        uint32_t length = 0;
        for (uint8_t byte; (byte = next_byte()) != END;) {
            if (byte == ESCAPE) byte = next_byte() == ESCAPED_END ? END : ESCAPE;
            if (length < capacity) message[length] = byte;
            if (length <= capacity) length++;
        }
        if (length > CRC_BYTES && length <= capacity && crc32(0, message, length) == CRC_RESIDUE)
            return length - CRC_BYTES;
    }
}

static void send_escaped(const uint8_t *data, uint32_t bytes) {
    for (; bytes--; data++) {
        if (*data == END || *data == ESCAPE) hal_send(ESCAPE);
        hal_send(*data == END ? ESCAPED_END : *data == ESCAPE ? ESCAPED_ESCAPE : *data);
    }
}

void frame_send(const void *header, uint32_t header_bytes, const void *payload, uint32_t bytes) {
    uint32_t crc = crc32(crc32(0, header, header_bytes), payload, bytes);
    hal_send(END);
    send_escaped(header, header_bytes);
    send_escaped(payload, bytes);
    send_escaped((const uint8_t *)&crc, CRC_BYTES);
    hal_send(END);
}
