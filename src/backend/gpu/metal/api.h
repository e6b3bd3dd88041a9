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
constexpr Method<Id()> kAlloc{"alloc"};
constexpr Method<Id()> kInit{"init"};
constexpr Method<Id()> kRetain{"retain"};
constexpr Method<void()> kRelease{"release"};
constexpr Method<bool(Sel)> kRespondsTo{"respondsToSelector:"};
}  // namespace NSObject

namespace NSString {
constexpr Method<Id(const char*, Integer)> kWithCString{"stringWithCString:encoding:"};
constexpr Method<const char*()> kUtf8{"UTF8String"};
}  // namespace NSString

namespace NSArray {
constexpr Method<Integer()> kCount{"count"};
constexpr Method<Id(Integer)> kObjectAt{"objectAtIndex:"};
}  // namespace NSArray

namespace NSError {
constexpr Method<Integer()> kCode{"code"};
constexpr Method<Id()> kDescription{"localizedDescription"};
}  // namespace NSError

namespace NSProcessInfo {
constexpr Method<Id()> kCurrent{"processInfo"};
constexpr Method<bool(OperatingSystemVersion)> kIsAtLeast{"isOperatingSystemAtLeastVersion:"};
constexpr Method<Id()> kVersionString{"operatingSystemVersionString"};
constexpr Method<Id(Integer, Id)> kBeginActivity{"beginActivityWithOptions:reason:"};
constexpr Method<void(Id)> kEndActivity{"endActivity:"};
}  // namespace NSProcessInfo

namespace MTLDevice {
constexpr Method<Id()> kName{"name"};
constexpr Method<bool(Integer)> kSupportsFamily{"supportsFamily:"};
constexpr Method<Integer()> kWorkingSetSize{"recommendedMaxWorkingSetSize"};
constexpr Method<Integer()> kAllocatedSize{"currentAllocatedSize"};
constexpr Method<Integer()> kMaxBufferLength{"maxBufferLength"};
constexpr Method<Integer()> kMaxGroupMemory{"maxThreadgroupMemoryLength"};
constexpr Method<void(bool)> kMaximizeCompilation{"setShouldMaximizeConcurrentCompilation:"};
constexpr Method<Id()> kNewQueue{"newCommandQueue"};
constexpr Method<Id(Integer, Integer)> kNewBuffer{"newBufferWithLength:options:"};
constexpr Method<Id(Id, Id, Id*)> kNewLibrary{"newLibraryWithSource:options:error:"};
constexpr Method<Id(Id, Id*)> kNewPipeline{"newComputePipelineStateWithFunction:error:"};
constexpr Method<Id(Id, Id*)> kNewResidencySet{"newResidencySetWithDescriptor:error:"};
}  // namespace MTLDevice

namespace MTLBuffer {
constexpr Method<void*()> kContents{"contents"};
}  // namespace MTLBuffer

namespace MTLResidencySet {
constexpr Method<void(Id)> kAdd{"addAllocation:"};
constexpr Method<void(Id)> kRemove{"removeAllocation:"};
constexpr Method<void()> kCommit{"commit"};
constexpr Method<void()> kRequest{"requestResidency"};
constexpr Method<void()> kEnd{"endResidency"};
}  // namespace MTLResidencySet

namespace MTLCompileOptions {
constexpr Method<void(Integer)> kSetLanguageVersion{"setLanguageVersion:"};
constexpr Method<void(bool)> kSetFastMath{"setFastMathEnabled:"};
constexpr Method<void(Integer)> kSetMathMode{"setMathMode:"};
constexpr Method<void(Integer)> kSetMathFunctions{"setMathFloatingPointFunctions:"};
}  // namespace MTLCompileOptions

namespace MTLLibrary {
constexpr Method<Id(Id)> kNewFunction{"newFunctionWithName:"};
}  // namespace MTLLibrary

namespace MTLComputePipelineState {
constexpr Method<Integer()> kMaxThreads{"maxTotalThreadsPerThreadgroup"};
constexpr Method<Integer()> kWaveWidth{"threadExecutionWidth"};
constexpr Method<Integer()> kGroupMemory{"staticThreadgroupMemoryLength"};
}  // namespace MTLComputePipelineState

namespace MTLCommandQueue {
constexpr Method<Id()> kCommandBuffer{"commandBuffer"};
constexpr Method<void(Id)> kAddResidencySet{"addResidencySet:"};
constexpr Method<void(Id)> kRemoveResidencySet{"removeResidencySet:"};
}  // namespace MTLCommandQueue

namespace MTLCommandBuffer {
constexpr Method<Id()> kComputeEncoder{"computeCommandEncoder"};
constexpr Method<void()> kCommit{"commit"};
constexpr Method<void()> kWait{"waitUntilCompleted"};
constexpr Method<Integer()> kStatus{"status"};
constexpr Method<Id()> kError{"error"};
}  // namespace MTLCommandBuffer

namespace MTLCommandEncoder {
constexpr Method<void()> kEndEncoding{"endEncoding"};
}  // namespace MTLCommandEncoder

namespace MTLComputeCommandEncoder {
constexpr Method<void(Id)> kSetPipeline{"setComputePipelineState:"};
constexpr Method<void(const void*, Integer, Integer)> kSetBytes{"setBytes:length:atIndex:"};
constexpr Method<void(Id, Integer, Integer)> kSetBuffer{"setBuffer:offset:atIndex:"};
constexpr Method<void(Size, Size)> kDispatch{"dispatchThreadgroups:threadsPerThreadgroup:"};
}  // namespace MTLComputeCommandEncoder

inline Id process_info() { return NSProcessInfo::kCurrent(class_named("NSProcessInfo")); }
inline bool is_macos_at_least(int major, int minor = 0) {
  return NSProcessInfo::kIsAtLeast(process_info(), {major, minor, 0});
}

inline std::string describe_error(Id error) {
  return error != nullptr ? from_ns_string(NSError::kDescription(error)) : "Metal gives no reason";
}

}  // namespace temper::gpu::metal
