// A test double of d4r's helper: the same functions, over a surface that is just an address.
#include "stores.h"

HELPER void d4r_sust_b32(u64 surface, int x, int y, u32 a) { *at<u32>(surface, x, y) = a; }
HELPER void d4r_sust_v2b16(u64 surface, int x, int y, u16 a, u16 b) { *at<u32>(surface, x, y) = a | b << 16; }
HELPER void d4r_sust_v4b16(u64 surface, int x, int y, u16 a, u16 b, u16 c, u16 d) {
    d4r_sust_v2b16(surface, x, y, a, b);
    d4r_sust_v2b16(surface, x + 4, y, c, d);
}
HELPER void d4r_sust_p_v4b32(u64 surface, int x, int y, u32 a, u32 b, u32 c, u32 d) {
    d4r_sust_b32(surface, 4 * x, y, a ^ b ^ c ^ d);
}
