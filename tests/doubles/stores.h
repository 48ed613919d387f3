#define HELPER extern "C" __attribute__((device, used))
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class T> __attribute__((device)) inline T* at(u64 surface, int x, int y) {
    return reinterpret_cast<T*>(surface + 4096 * y + x);
}
