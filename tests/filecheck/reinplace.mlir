// RUN: fxmlir-opt %s --effects --reinplace | FileCheck %s

!t = tensor<8xf32>
!i = tensor<1xi64>
!v = tensor<1xf32>

// CHECK-LABEL: @cache_is_updated_where_it_lies
// CHECK-NEXT: "aten.scatter_.src"{{.*}}fx.writes = [0]
// CHECK-NEXT: return
func.func @cache_is_updated_where_it_lies(%cache: !t, %at: !i, %new: !v) {
  %next = "aten.scatter.src"(%cache, %at, %new) {dim = 0, index = 1 : index, src = 2 : index} : (!t, !i, !v) -> !t
  %write = "aten.copy_.default"(%cache, %next) {fx.writes = [0], fx.aliases = [0]} : (!t, !t) -> !t
  return
}

// CHECK-LABEL: @old_cache_that_is_still_read_stays
// CHECK-NEXT: "aten.scatter.src"
// CHECK: "aten.copy_.default"
func.func @old_cache_that_is_still_read_stays(%cache: !t, %at: !i, %new: !v) -> !t {
  %next = "aten.scatter.src"(%cache, %at, %new) {dim = 0, index = 1 : index, src = 2 : index} : (!t, !i, !v) -> !t
  %old = "aten.exp.default"(%cache) : (!t) -> !t
  %write = "aten.copy_.default"(%cache, %next) {fx.writes = [0], fx.aliases = [0]} : (!t, !t) -> !t
  return %old : !t
}
