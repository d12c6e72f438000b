include models/keywords/keywords.mk models/stream/stream.mk models/digits/digits.mk

OBJECTS := $(addsuffix .o,main.c $(KEYWORDS_SOURCES) $(STREAM_SOURCES) $(DIGITS_SOURCES))

image.elf: $(OBJECTS)
	$(LINK) $^ $(DIGITS_LIBS) -o $@

main.c.o: override CFLAGS += $(MAIN_FLAGS)

$(OBJECTS): %.o: %
	$(CC) $(CFLAGS) $(KEYWORDS_INCLUDES) $(STREAM_INCLUDES) $(DIGITS_INCLUDES) -c $< -o $@
