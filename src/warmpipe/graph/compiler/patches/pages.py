"""Has a CPU library ask Linux for huge pages for its large buffers.

The C library maps a large buffer afresh each time, and each small page then costs a fault.
"""

HELPER = """
#include <sys/mman.h>
static AOTITorchError warmpipe_empty_strided(
    int64_t rank, const int64_t* sizes, const int64_t* strides,
    int32_t dtype, int32_t device, int32_t index, AtenTensorHandle* made) {
  constexpr uintptr_t huge_page = 2 << 20;
  void* data;
  int64_t bytes;
  if (auto error = aoti_torch_empty_strided(rank, sizes, strides, dtype, device, index, made)) {
    return error;
  }
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(*made, &data));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(*made, &bytes));
  const uintptr_t start = (reinterpret_cast<uintptr_t>(data) + huge_page - 1) & -huge_page;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -huge_page;
  if (start < end) ::madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
  return AOTI_TORCH_SUCCESS;
}
#define aoti_torch_empty_strided warmpipe_empty_strided
"""
