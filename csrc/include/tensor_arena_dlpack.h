/* DLPack's types for tensor_arena.h, which includes this file.
 *
 * They come from the real dlpack.h where there is one, and whatever that lacks of version 1.1 of
 * the ABI is declared here. Its include guard is taken, so including it later is harmless. */
#ifndef TENSOR_ARENA_DLPACK_H
#define TENSOR_ARENA_DLPACK_H

#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include("dlpack.h")
#include "dlpack.h"
#elif __has_include("dlpack/dlpack.h")
#include "dlpack/dlpack.h"
#endif
#endif

/* clang-format off */
#ifndef DLPACK_DLPACK_H_
#define DLPACK_DLPACK_H_
#define DLPACK_DLL
#ifdef __cplusplus
#define DLPACK_EXTERN_C extern "C"
#else
#define DLPACK_EXTERN_C
#endif
typedef enum {
    kDLCPU = 1, kDLCUDA, kDLCUDAHost, kDLOpenCL, kDLVulkan = 7, kDLMetal, kDLVPI, kDLROCM,
    kDLROCMHost, kDLExtDev, kDLCUDAManaged, kDLOneAPI, kDLWebGPU, kDLHexagon, kDLMAIA
} DLDeviceType;
typedef enum { kDLInt, kDLUInt, kDLFloat, kDLOpaqueHandle, kDLBfloat, kDLComplex } DLDataTypeCode;
typedef struct { DLDeviceType device_type; int32_t device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensor {
    DLTensor dl_tensor;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensor *self);
} DLManagedTensor;
#endif

/* What came after 0.6, which is the version that Debian 12 has. */
#ifndef DLPACK_MAJOR_VERSION
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 1
#define DLPACK_FLAG_BITMASK_READ_ONLY 1UL
#define DLPACK_FLAG_BITMASK_IS_COPIED 2UL
#define DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED 4UL
#define kDLBool 6
#define kDLFloat8_e3m4 7
#define kDLFloat8_e4m3 8
#define kDLFloat8_e4m3b11fnuz 9
#define kDLFloat8_e4m3fn 10
#define kDLFloat8_e4m3fnuz 11
#define kDLFloat8_e5m2 12
#define kDLFloat8_e5m2fnuz 13
#define kDLFloat8_e8m0fnu 14
#define kDLFloat6_e2m3fn 15
#define kDLFloat6_e3m2fn 16
#define kDLFloat4_e2m1fn 17
typedef struct { uint32_t major, minor; } DLPackVersion;
typedef struct DLManagedTensorVersioned {
    DLPackVersion version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif
/* clang-format on */

#endif
