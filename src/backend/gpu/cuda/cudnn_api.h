#pragma once

#include <cstddef>
#include <cstdint>

#include "system/shared_library.h"

// The part of cuDNN's backend API that we use. tests/verify/test_vendor_headers.py compares each line that
// ends in one of NVIDIA's names with their headers.
namespace temper::gpu::cuda::cudnn {

// Kinds of descriptor.
constexpr int kTensor = 17;       // CUDNN_BACKEND_TENSOR_DESCRIPTOR
constexpr int kPointwise = 0;     // CUDNN_BACKEND_POINTWISE_DESCRIPTOR
constexpr int kPointwiseOp = 13;  // CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR
constexpr int kMatmul = 18;       // CUDNN_BACKEND_MATMUL_DESCRIPTOR
constexpr int kMatmulOp = 19;     // CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR
constexpr int kReduction = 21;    // CUDNN_BACKEND_REDUCTION_DESCRIPTOR
constexpr int kReductionOp = 22;  // CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR
constexpr int kReshapeOp = 31;    // CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR
constexpr int kGraph = 15;        // CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR
constexpr int kHeuristic = 4;     // CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR
constexpr int kEngineConfig = 3;  // CUDNN_BACKEND_ENGINECFG_DESCRIPTOR
constexpr int kPlan = 5;          // CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR
constexpr int kArguments = 16;    // CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR

// Attributes.
constexpr int kTensorAlignment = 900;       // CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT
constexpr int kTensorType = 901;            // CUDNN_ATTR_TENSOR_DATA_TYPE
constexpr int kTensorSizes = 902;           // CUDNN_ATTR_TENSOR_DIMENSIONS
constexpr int kTensorStrides = 903;         // CUDNN_ATTR_TENSOR_STRIDES
constexpr int kTensorId = 906;              // CUDNN_ATTR_TENSOR_UNIQUE_ID
constexpr int kTensorIsVirtual = 907;       // CUDNN_ATTR_TENSOR_IS_VIRTUAL
constexpr int kTensorIsByValue = 908;       // CUDNN_ATTR_TENSOR_IS_BY_VALUE
constexpr int kTensorOffsets = 913;         // CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC
constexpr int kPointwiseMode = 0;           // CUDNN_ATTR_POINTWISE_MODE
constexpr int kPointwisePrecision = 1;      // CUDNN_ATTR_POINTWISE_MATH_PREC
constexpr int kPointwiseAxis = 9;           // CUDNN_ATTR_POINTWISE_AXIS
constexpr int kPointwiseOpSettings = 750;   // CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR
constexpr int kPointwiseOpFirst = 751;      // CUDNN_ATTR_OPERATION_POINTWISE_XDESC
constexpr int kPointwiseOpSecond = 752;     // CUDNN_ATTR_OPERATION_POINTWISE_BDESC
constexpr int kPointwiseOpThird = 758;      // CUDNN_ATTR_OPERATION_POINTWISE_TDESC
constexpr int kPointwiseOpOut = 753;        // CUDNN_ATTR_OPERATION_POINTWISE_YDESC
constexpr int kMatmulPrecision = 1500;      // CUDNN_ATTR_MATMUL_COMP_TYPE
constexpr int kMatmulOpSettings = 1523;     // CUDNN_ATTR_OPERATION_MATMUL_DESC
constexpr int kMatmulOpA = 1520;            // CUDNN_ATTR_OPERATION_MATMUL_ADESC
constexpr int kMatmulOpB = 1521;            // CUDNN_ATTR_OPERATION_MATMUL_BDESC
constexpr int kMatmulOpOut = 1522;          // CUDNN_ATTR_OPERATION_MATMUL_CDESC
constexpr int kMatmulOpM = 1525;            // CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC
constexpr int kMatmulOpN = 1526;            // CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC
constexpr int kMatmulOpK = 1527;            // CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC
constexpr int kReductionMode = 1600;        // CUDNN_ATTR_REDUCTION_OPERATOR
constexpr int kReductionPrecision = 1601;   // CUDNN_ATTR_REDUCTION_COMP_TYPE
constexpr int kReductionOpSettings = 1612;  // CUDNN_ATTR_OPERATION_REDUCTION_DESC
constexpr int kReductionOpIn = 1610;        // CUDNN_ATTR_OPERATION_REDUCTION_XDESC
constexpr int kReductionOpOut = 1611;       // CUDNN_ATTR_OPERATION_REDUCTION_YDESC
constexpr int kReshapeOpIn = 2200;          // CUDNN_ATTR_OPERATION_RESHAPE_XDESC
constexpr int kReshapeOpOut = 2201;         // CUDNN_ATTR_OPERATION_RESHAPE_YDESC
constexpr int kGraphHandle = 800;           // CUDNN_ATTR_OPERATIONGRAPH_HANDLE
constexpr int kGraphOps = 801;              // CUDNN_ATTR_OPERATIONGRAPH_OPS
constexpr int kHeuristicMode = 200;         // CUDNN_ATTR_ENGINEHEUR_MODE
constexpr int kHeuristicGraph = 201;        // CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH
constexpr int kHeuristicResults = 202;      // CUDNN_ATTR_ENGINEHEUR_RESULTS
constexpr int kPlanHandle = 400;            // CUDNN_ATTR_EXECUTION_PLAN_HANDLE
constexpr int kPlanConfig = 401;            // CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG
constexpr int kPlanWorkspace = 402;         // CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE
constexpr int kArgumentIds = 1000;          // CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS
constexpr int kArgumentAddresses = 1001;    // CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS
constexpr int kArgumentWorkspace = 1003;    // CUDNN_ATTR_VARIANT_PACK_WORKSPACE

// The types of attributes.
constexpr int kAsHandle = 0;          // CUDNN_TYPE_HANDLE
constexpr int kAsDataType = 1;        // CUDNN_TYPE_DATA_TYPE
constexpr int kAsBoolean = 2;         // CUDNN_TYPE_BOOLEAN
constexpr int kAsInt64 = 3;           // CUDNN_TYPE_INT64
constexpr int kAsAddress = 6;         // CUDNN_TYPE_VOID_PTR
constexpr int kAsHeuristicMode = 8;   // CUDNN_TYPE_HEUR_MODE
constexpr int kAsPointwiseMode = 14;  // CUDNN_TYPE_POINTWISE_MODE
constexpr int kAsDescriptor = 15;     // CUDNN_TYPE_BACKEND_DESCRIPTOR
constexpr int kAsReductionMode = 18;  // CUDNN_TYPE_REDUCTION_OPERATOR_TYPE

// Values.
constexpr int kFloat = 0;           // CUDNN_DATA_FLOAT
constexpr int kBfloat16 = 9;        // CUDNN_DATA_BFLOAT16
constexpr int kInt32 = 4;           // CUDNN_DATA_INT32
constexpr int kInt64 = 10;          // CUDNN_DATA_INT64
constexpr int kBoolean = 11;        // CUDNN_DATA_BOOLEAN
constexpr int kAdd = 0;             // CUDNN_POINTWISE_ADD
constexpr int kSubtract = 9;        // CUDNN_POINTWISE_SUB
constexpr int kMultiply = 1;        // CUDNN_POINTWISE_MUL
constexpr int kDivide = 6;          // CUDNN_POINTWISE_DIV
constexpr int kExp = 13;            // CUDNN_POINTWISE_EXP
constexpr int kLog = 15;            // CUDNN_POINTWISE_LOG
constexpr int kIdentity = 21;       // CUDNN_POINTWISE_IDENTITY
constexpr int kAbove = 302;         // CUDNN_POINTWISE_CMP_GT
constexpr int kAtLeast = 303;       // CUDNN_POINTWISE_CMP_GE
constexpr int kBelow = 304;         // CUDNN_POINTWISE_CMP_LT
constexpr int kAnd = 400;           // CUDNN_POINTWISE_LOGICAL_AND
constexpr int kIndex = 501;         // CUDNN_POINTWISE_GEN_INDEX
constexpr int kSelect = 601;        // CUDNN_POINTWISE_BINARY_SELECT
constexpr int kSum = 0;             // CUDNN_REDUCE_TENSOR_ADD
constexpr int kMaximum = 3;         // CUDNN_REDUCE_TENSOR_MAX
constexpr int kQuickHeuristic = 3;  // CUDNN_HEUR_MODE_A

struct Api {
  SharedLibrary library;
  const char* (*status_text)(int) = library["cudnnGetErrorString"];
  void (*last_error)(char*, size_t) = library["cudnnGetLastErrorString"];
  int (*create)(void**) = library["cudnnCreate"];
  int (*destroy)(void*) = library["cudnnDestroy"];
  int (*set_stream)(void*, void*) = library["cudnnSetStream"];
  int (*create_descriptor)(int, void**) = library["cudnnBackendCreateDescriptor"];
  int (*destroy_descriptor)(void*) = library["cudnnBackendDestroyDescriptor"];
  int (*set)(void*, int, int, int64_t, const void*) = library["cudnnBackendSetAttribute"];
  int (*get)(void*, int, int, int64_t, int64_t*, void*) = library["cudnnBackendGetAttribute"];
  int (*finalize)(void*) = library["cudnnBackendFinalize"];
  int (*execute)(void*, void*, void*) = library["cudnnBackendExecute"];
};

}  // namespace temper::gpu::cuda::cudnn
