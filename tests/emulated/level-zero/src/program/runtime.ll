; What a translated kernel calls. `Launch` in run.rs is the other side of %launch.

%launch = type { [3 x i64], [3 x i64], i64 (%launch*, i64, i64, i64, i32)* }

@current = internal thread_local(initialexec) global %launch* null

; Checks an access to global memory, and gives the host's address for it.
define internal i64 @reach(i64 %address, i64 %bytes, i64 %alignment, i32 %writes) #1000 {
  %launch = load %launch*, %launch** @current
  %field = getelementptr %launch, %launch* %launch, i32 0, i32 2
  %check = load i64 (%launch*, i64, i64, i64, i32)*, i64 (%launch*, i64, i64, i64, i32)** %field
  %host = call i64 %check(%launch* %launch, i64 %address, i64 %bytes, i64 %alignment, i32 %writes)
  ret i64 %host
}

define internal i64 @_Z13get_global_idj(i32 %dimension) {
  %launch = load %launch*, %launch** @current
  %field = getelementptr %launch, %launch* %launch, i32 0, i32 0, i32 %dimension
  %id = load i64, i64* %field
  ret i64 %id
}

define internal i64 @_Z15get_global_sizej(i32 %dimension) {
  %launch = load %launch*, %launch** @current
  %field = getelementptr %launch, %launch* %launch, i32 0, i32 1, i32 %dimension
  %size = load i64, i64* %field
  ret i64 %size
}

; Work items run one after another, so it needs no order.
define internal i32 @_Z10atomic_addPU3AS1Vii(i32 addrspace(1)* %word, i32 %addend) {
  %device = ptrtoint i32 addrspace(1)* %word to i64
  %host = call i64 @reach(i64 %device, i64 4, i64 4, i32 1)
  %checked = inttoptr i64 %host to i32*
  %old = atomicrmw add i32* %checked, i32 %addend monotonic
  ret i32 %old
}

; OpenCL lets this be 2.5 units in the last place off, so the last bit of a normal result is wrong.
define internal float @divide(float %dividend, float %divisor) {
  %exact = fdiv float %dividend, %divisor
  %bits = bitcast float %exact to i32
  %field = and i32 %bits, 2139095040
  %lowered = sub i32 %field, 1
  %is_normal = icmp ult i32 %lowered, 2139095039
  %error = zext i1 %is_normal to i32
  %wrong = xor i32 %bits, %error
  %quotient = bitcast i32 %wrong to float
  ret float %quotient
}

define internal i32 @_Z3clzi(i32 %value) {
  %zeros = call i32 @llvm.ctlz.i32(i32 %value, i1 false)
  ret i32 %zeros
}

define internal float @_Z4fabsf(float %value) {
  %magnitude = call float @llvm.fabs.f32(float %value)
  ret float %magnitude
}

define internal double @_Z4fabsd(double %value) {
  %magnitude = call double @llvm.fabs.f64(double %value)
  ret double %magnitude
}

declare i32 @llvm.ctlz.i32(i32, i1)
declare float @llvm.fabs.f32(float)
declare double @llvm.fabs.f64(double)

attributes #1000 = { nounwind }
