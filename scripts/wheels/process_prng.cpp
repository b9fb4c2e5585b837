// Wine 8 lacks bcryptprimitives.dll, from which safetensors imports this function. It is no part of a wheel.
#include <windows.h>

#include <bcrypt.h>

extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE bytes, SIZE_T count) {
  return BCryptGenRandom(nullptr, bytes, count, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
