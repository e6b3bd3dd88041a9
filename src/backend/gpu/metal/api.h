#pragma once

#include <cstdint>

#include "backend/gpu/metal/objc.h"

// Every method and constant of Apple's that the driver uses, under Apple's names. tests/verify/test_macos.py
// compares each selector, receiver, prototype and value with Apple's metal-cpp headers.
namespace temper::gpu::metal {

using Integer = int64_t;  // NSInteger and NSUInteger: no value here comes near the sign bit

struct Size {
  Integer width, height, depth;
};

struct OperatingSystemVersion {
  Integer major_version, minor_version, patch_version;
};

constexpr Integer kUTF8StringEncoding = 4;
constexpr Integer kActivityUserInitiated = 0xffffff;  // among other things, no idle sleep and no App Nap
constexpr Integer kGPUFamilyApple5 = 1005;            // what a virtual machine on Apple silicon shows
constexpr Integer kGPUFamilyApple7 = 1007;            // M1, the first with simdgroup matrices
constexpr Integer kGPUFamilyApple10 = 1010;           // M5, the first with neural accelerators
constexpr Integer kGPUFamilyMetal3 = 5001;            // which a virtual machine lacks
constexpr Integer kLanguageVersion3_1 = 0x30001;
constexpr Integer kLanguageVersion4_0 = 0x40000;
constexpr Integer kMathModeSafe = 0;
constexpr Integer kMathFloatingPointFunctionsPrecise = 1;
constexpr Integer kResourceStorageModeShared = 0;
constexpr Integer kCommandBufferStatusCompleted = 4;
constexpr Integer kCommandBufferErrorTimeout = 2;
constexpr Integer kCommandBufferErrorOutOfMemory = 8;

namespace NSObject {
inline constexpr Method<Id()> kAlloc{"alloc"};
inline constexpr Method<Id()> kInit{"init"};
inline constexpr Method<Id()> kRetain{"retain"};
inline constexpr Method<void()> kRelease{"release"};
inline constexpr Method<bool(Sel)> kRespondsTo{"respondsToSelector:"};
}  // namespace NSObject

namespace NSString {
inline constexpr Method<Id(const char*, Integer)> kWithCString{"stringWithCString:encoding:"};
inline constexpr Method<const char*()> kUtf8{"UTF8String"};
}  // namespace NSString

namespace NSArray {
inline constexpr Method<Integer()> kCount{"count"};
inline constexpr Method<Id(Integer)> kObjectAt{"objectAtIndex:"};
}  // namespace NSArray

namespace NSError {
inline constexpr Method<Integer()> kCode{"code"};
inline constexpr Method<Id()> kDescription{"localizedDescription"};
}  // namespace NSError

namespace NSProcessInfo {
inline constexpr Method<Id()> kCurrent{"processInfo"};
inline constexpr Method<bool(OperatingSystemVersion)> kIsAtLeast{"isOperatingSystemAtLeastVersion:"};
inline constexpr Method<Id()> kVersionString{"operatingSystemVersionString"};
inline constexpr Method<Id(Integer, Id)> kBeginActivity{"beginActivityWithOptions:reason:"};
inline constexpr Method<void(Id)> kEndActivity{"endActivity:"};
}  // namespace NSProcessInfo

namespace MTLDevice {
inline constexpr Method<Id()> kName{"name"};
inline constexpr Method<bool(Integer)> kSupportsFamily{"supportsFamily:"};
inline constexpr Method<Integer()> kWorkingSetSize{"recommendedMaxWorkingSetSize"};
inline constexpr Method<Integer()> kAllocatedSize{"currentAllocatedSize"};
inline constexpr Method<Integer()> kMaxBufferLength{"maxBufferLength"};
inline constexpr Method<Integer()> kMaxGroupMemory{"maxThreadgroupMemoryLength"};
inline constexpr Method<void(bool)> kMaximizeCompilation{"setShouldMaximizeConcurrentCompilation:"};
inline constexpr Method<Id()> kNewQueue{"newCommandQueue"};
inline constexpr Method<Id(Integer, Integer)> kNewBuffer{"newBufferWithLength:options:"};
inline constexpr Method<Id(Id, Id, Id*)> kNewLibrary{"newLibraryWithSource:options:error:"};
inline constexpr Method<Id(Id, Id*)> kNewPipeline{"newComputePipelineStateWithFunction:error:"};
inline constexpr Method<Id(Id, Id*)> kNewResidencySet{"newResidencySetWithDescriptor:error:"};
}  // namespace MTLDevice

namespace MTLBuffer {
inline constexpr Method<void*()> kContents{"contents"};
}  // namespace MTLBuffer

namespace MTLResidencySet {
inline constexpr Method<void(Id)> kAdd{"addAllocation:"};
inline constexpr Method<void(Id)> kRemove{"removeAllocation:"};
inline constexpr Method<void()> kCommit{"commit"};
inline constexpr Method<void()> kRequest{"requestResidency"};
inline constexpr Method<void()> kEnd{"endResidency"};
}  // namespace MTLResidencySet

namespace MTLCompileOptions {
inline constexpr Method<void(Integer)> kSetLanguageVersion{"setLanguageVersion:"};
inline constexpr Method<void(bool)> kSetFastMath{"setFastMathEnabled:"};
inline constexpr Method<void(Integer)> kSetMathMode{"setMathMode:"};
inline constexpr Method<void(Integer)> kSetMathFunctions{"setMathFloatingPointFunctions:"};
}  // namespace MTLCompileOptions

namespace MTLLibrary {
inline constexpr Method<Id(Id)> kNewFunction{"newFunctionWithName:"};
}  // namespace MTLLibrary

namespace MTLComputePipelineState {
inline constexpr Method<Integer()> kMaxThreads{"maxTotalThreadsPerThreadgroup"};
inline constexpr Method<Integer()> kWaveWidth{"threadExecutionWidth"};
inline constexpr Method<Integer()> kGroupMemory{"staticThreadgroupMemoryLength"};
}  // namespace MTLComputePipelineState

namespace MTLCommandQueue {
inline constexpr Method<Id()> kCommandBuffer{"commandBuffer"};
inline constexpr Method<void(Id)> kAddResidencySet{"addResidencySet:"};
inline constexpr Method<void(Id)> kRemoveResidencySet{"removeResidencySet:"};
}  // namespace MTLCommandQueue

namespace MTLCommandBuffer {
inline constexpr Method<Id()> kComputeEncoder{"computeCommandEncoder"};
inline constexpr Method<void()> kCommit{"commit"};
inline constexpr Method<void()> kWait{"waitUntilCompleted"};
inline constexpr Method<Integer()> kStatus{"status"};
inline constexpr Method<Id()> kError{"error"};
}  // namespace MTLCommandBuffer

namespace MTLCommandEncoder {
inline constexpr Method<void()> kEndEncoding{"endEncoding"};
}  // namespace MTLCommandEncoder

namespace MTLComputeCommandEncoder {
inline constexpr Method<void(Id)> kSetPipeline{"setComputePipelineState:"};
inline constexpr Method<void(const void*, Integer, Integer)> kSetBytes{"setBytes:length:atIndex:"};
inline constexpr Method<void(Id, Integer, Integer)> kSetBuffer{"setBuffer:offset:atIndex:"};
inline constexpr Method<void(Size, Size)> kDispatch{"dispatchThreadgroups:threadsPerThreadgroup:"};
}  // namespace MTLComputeCommandEncoder

inline Id process_info() { return NSProcessInfo::kCurrent(class_named("NSProcessInfo")); }
inline bool is_macos_at_least(int major, int minor = 0) {
  return NSProcessInfo::kIsAtLeast(process_info(), {major, minor, 0});
}

inline std::string describe_error(Id error) {
  return error != nullptr ? from_ns_string(NSError::kDescription(error)) : "Metal gives no reason";
}

}  // namespace temper::gpu::metal
