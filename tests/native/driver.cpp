// Stands in for libcuda.so.1 behind the real bindings. It prints each call that matters, and runs nothing.
#include <cstdio>
#include <cstring>

namespace {

constexpr int kNotFound = 500;
int contexts;  // that have been pushed

int nothing() { return 0; }
int driver_version(int* version) { return *version = 13000, 0; }
int device_get(int* device, int ordinal) { return *device = ordinal, 0; }
int retain(long* context, int device) { return *context = 100 + device, 0; }
int push(long context) { return std::printf("context %ld\n", context), ++contexts, 0; }
int pop(long*) { return --contexts, 0; }
int load(long* module, const char* image) { return std::printf("load %.3s\n", image + 1), *module = 7, 0; }
int find(long* function, long module, const char* name) {
  return std::printf("find %s in %ld\n", name, module), *function = 8, 0;
}

int launch(long function, int x, int y, int z, int threads, int height, int depth, int shared_bytes, long stream,
           long** arguments, void* extra) {
  std::printf("launch %ld on %ld: %d blocks of %d, with %ld\n", function, stream, x * y * z, threads * height * depth,
              *arguments[0]);
  return contexts != 1 || shared_bytes || extra || !x;  // 1 is an invalid value
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, long, int* status) {
  const struct {
    const char* name;
    void* address;
  } known[] = {
      {"cuInit", (void*)nothing},         {"cuDriverGetVersion", (void*)driver_version},
      {"cuDeviceGet", (void*)device_get}, {"cuDevicePrimaryCtxRetain", (void*)retain},
      {"cuCtxPushCurrent", (void*)push},  {"cuCtxPopCurrent", (void*)pop},
      {"cuModuleLoadData", (void*)load},  {"cuModuleGetFunction", (void*)find},
      {"cuLaunchKernel", (void*)launch},
  };
  *address = nullptr;
  for (const auto& each : known) {
    if (!std::strcmp(each.name, name)) *address = each.address;
  }
  if (status) *status = !*address;
  return *address ? 0 : kNotFound;
}
