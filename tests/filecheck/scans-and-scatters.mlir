// RUN: fxmlir-opt %s --split-input-file --effects --decompose --canonicalize --cse --fuse --schedule | FileCheck %s

!x = tensor<4x64xf32>

// CHECK-LABEL: @a_scan_fuses_with_both_neighbours
// CHECK-NEXT: "graph.call"
// CHECK-NEXT: return
// CHECK: "fx.scan"
// CHECK: "kernel.scan"{{.*}}kind = "sum"{{.*}} -> f64
func.func @a_scan_fuses_with_both_neighbours(%x: !x) -> !x {
  %0 = "aten.exp.default"(%x) : (!x) -> !x
  %1 = "aten.cumsum.default"(%0) {dim = 1} : (!x) -> !x
  %2 = "aten.neg.default"(%1) : (!x) -> !x
  return %2 : !x
}

// -----

!cache = tensor<100x64xf32>
!slots = tensor<2xi64>
!new = tensor<2x64xf32>

// CHECK-LABEL: @a_cache_is_not_copied
// CHECK: "fx.scatter"
// CHECK-NOT: "fx.materialize"
// CHECK: "kernel.check"
// CHECK: "kernel.store"{{.*}}at = "64*g0 + i1"
func.func @a_cache_is_not_copied(%cache: !cache, %slots: !slots, %new: !new) {
  %0 = "aten.index_copy_.default"(%cache, %slots, %new) {dim = 0, fx.aliases = [0], fx.writes = [0], index = 1 : index, source = 2 : index} : (!cache, !slots, !new) -> !cache
  return
}
