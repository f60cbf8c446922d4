/* A check that ends the program, and data that tells every byte and every message apart. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline unsigned char byte_at(size_t offset, int seed)
{
    return offset * 7 + offset / 251 + seed * 13 + 1;
}

static inline unsigned char *fill(void *bytes, size_t length, int seed)
{
    for (size_t i = 0; i < length; i++)
        ((unsigned char *)bytes)[i] = byte_at(i, seed);
    return bytes;
}

static inline unsigned char *pattern(size_t length, int seed)
{
    return fill(malloc(length + 1), length, seed);
}

static inline int holds(const void *bytes, size_t length, int seed)
{
    for (size_t i = 0; i < length; i++)
        if (((const unsigned char *)bytes)[i] != byte_at(i, seed))
            return 0;
    return 1;
}
