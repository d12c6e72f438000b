/* Messages over the UART: each is followed by its CRC-32, and delimited as in SLIP (RFC 1055). */
#pragma once
#include <stdint.h>

enum { CRC_BYTES = 4 };

/* Waits for an undamaged message that fits `capacity` with its CRC, and returns its length. */
uint32_t frame_receive(uint8_t *message, uint32_t capacity);

/* Sends a header and a payload as one message. */
void frame_send(const void *header, uint32_t header_bytes, const void *payload, uint32_t bytes);
