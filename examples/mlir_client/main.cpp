// A JIT that merges a new adapter into its weights 100 times, in one MLIRContext.
// Memory stays flat. With --no-gc it grows, as it does in any context whose constants are its own.
#include <cstdio>
#include <deque>
#include <fstream>
#include <set>

#include "arena_resources.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/Process.h"

using namespace mlir;

namespace {

constexpr int compilations = 100;
constexpr size_t variantsKept = 3;

// The last three arguments of each function become constants.
constexpr const char *source = R"(
!T = tensor<512x512xf32>
func.func @merged(%x: !T, %weight: !T, %delta: !T, %scale: !T) -> !T {
  %0 = arith.mulf %delta, %scale : !T
  %1 = arith.addf %weight, %0 : !T
  %2 = arith.mulf %x, %1 : !T
  return %2 : !T
}
// The operands are needed anyway, so folding this one would only add a tensor.
func.func @tied(%x: !T, %weight: !T, %delta: !T, %scale: !T) -> (!T, !T, !T) {
  %0 = arith.addf %weight, %delta : !T
  %1 = arith.mulf %x, %0 : !T
  return %1, %weight, %delta : !T, !T, !T
})";

using Items = llvm::function_ref<float(int64_t)>;

// Small integers, so that the folded values can be checked exactly.
float weightAt(int64_t index) {
    return float(index % 1009);
}

float deltaAt(int64_t index, int adapter) {
    return float(index % 13 + adapter);
}

// Empty unless the value is a constant in a resource.
ArrayRef<float> itemsOf(Value value) {
    auto constant = value.getDefiningOp<arith::ConstantOp>();
    auto resource =
        constant ? dyn_cast<DenseF32ResourceElementsAttr>(constant.getValue()) : nullptr;
    return resource ? *resource.tryGetAsArrayRef() : ArrayRef<float>();
}

// The resident memory of the process, or 0 where there is no /proc.
size_t processKiB() {
    size_t total = 0, resident = 0;
    std::ifstream("/proc/self/statm") >> total >> resident;
    return resident * llvm::sys::Process::getPageSizeEstimate() >> 10;
}

class Jit {
  public:
    explicit Jit(tarena *arena) : arena(arena), resources(context, arena) {
        context.loadDialect<arith::ArithDialect, func::FuncDialect>();
    }

    ModuleOp compile(int adapter) {
        if (variants.size() == variantsKept) variants.pop_front();
        ModuleOp module = *variants.emplace_back(parseSourceString<ModuleOp>(source, &context));
        for (auto function : llvm::to_vector(module.getOps<func::FuncOp>())) {
            bindLastArgument(function, [](int64_t) { return 0.5f; });
            bindLastArgument(function, [&](int64_t index) { return deltaAt(index, adapter); });
            bindLastArgument(function, weightAt);
            eraseUnusedOps(function);
            ++(resources.speculate([&] { return foldIfSmaller(function); }) ? commits : rollbacks);
        }
        return module;
    }

    void collect() {
        resources.collect(llvm::map_to_vector(variants, [](auto &variant) { return *variant; }));
    }

    void report(int done) const {
        tarena_stats stats = TARENA_STATS_INIT;
        check(tarena_get_stats(arena, &stats));
        std::printf("%12d %7d %9d %7zu %9zu %9zu %11zu\n", done, commits, rollbacks,
                    stats.live_tensors, resources.entryCount(), stats.resident_bytes >> 10,
                    processKiB());
    }

  private:
    // Computes a constant in its final place, and has `value`'s users take that instead.
    void replaceByConstant(OpBuilder builder, Value value, Items items) {
        auto fill = [](void *user, const DLTensor *out) {
            for (int64_t index = 0; index < out->shape[0] * out->strides[0]; index++)
                static_cast<float *>(out->data)[index] = (*static_cast<Items *>(user))(index);
            return 0;
        };
        auto type = cast<ShapedType>(value.getType());
        tarena_id id;
        check(tarena_build(arena, {kDLFloat, 32, 1}, int32_t(type.getRank()),
                           type.getShape().data(), fill, &items, &id));
        auto attribute = resources.attribute(type, id);
        value.replaceAllUsesWith(builder.create<arith::ConstantOp>(value.getLoc(), attribute));
    }

    void bindLastArgument(func::FuncOp function, Items items) {
        replaceByConstant(OpBuilder(function.getBody()), function.getArguments().back(), items);
        function.eraseArgument(function.getNumArguments() - 1);
    }

    static void eraseUnusedOps(func::FuncOp function) {
        for (Operation &op : llvm::make_early_inc_range(llvm::reverse(function.front())))
            if (isOpTriviallyDead(&op)) op.erase();
    }

    void fold(func::FuncOp function) {
        for (Operation &op : function.front()) {
            if (!isa<arith::AddFOp, arith::MulFOp>(op)) continue;
            ArrayRef<float> left = itemsOf(op.getOperand(0)), right = itemsOf(op.getOperand(1));
            if (left.empty() || right.empty()) continue;
            bool adds = isa<arith::AddFOp>(op);
            replaceByConstant(OpBuilder(&op), op.getResult(0), [&](int64_t index) {
                return adds ? left[index] + right[index] : left[index] * right[index];
            });
        }
        eraseUnusedOps(function);
    }

    size_t tensorCount(func::FuncOp function) const {
        std::set<tarena_id> ids;
        resources.walk(function, [&](tarena_id id) { ids.insert(id); });
        return ids.size();
    }

    // A rollback does not undo edits to the IR, so the attempt is made on a clone.
    bool foldIfSmaller(func::FuncOp function) {
        OwningOpRef<func::FuncOp> trial = function.clone();
        fold(*trial);
        if (tensorCount(*trial) >= tensorCount(function)) return false;
        function.getBody().takeBody(trial->getBody());
        return true;
    }

    tarena *arena;
    MLIRContext context{MLIRContext::Threading::DISABLED};
    ArenaResources resources;
    std::deque<OwningOpRef<ModuleOp>> variants;
    int commits = 0, rollbacks = 0;
};

bool isRight(ModuleOp module, int adapter) {
    auto returned = [&](StringRef name, unsigned result) {
        return module.lookupSymbol<func::FuncOp>(name).front().back().getOperand(result);
    };
    ArrayRef<float> merged = itemsOf(returned("merged", 0).getDefiningOp()->getOperand(1));
    ArrayRef<float> delta = itemsOf(returned("tied", 2));
    if (failed(verify(module)) || merged.empty() || delta.size() != merged.size()) return false;
    for (size_t index = 0; index < merged.size(); index++)
        if (delta[index] != deltaAt(index, adapter) ||
            merged[index] != weightAt(index) + delta[index] / 2)
            return false;
    return true;
}

} // namespace

int main(int count, char **arguments) {
    bool collects = count < 2 || StringRef(arguments[1]) != "--no-gc";
    std::unique_ptr<tarena, decltype(&tarena_close)> arena(tarena_open(nullptr), tarena_close);
    if (!arena) llvm::report_fatal_error(tarena_last_error(), false);
    Jit jit(arena.get());

    std::puts("compilations commits rollbacks tensors resources arena_KiB process_KiB");
    ModuleOp previous;
    for (int adapter = 1; adapter <= compilations; adapter++) {
        ModuleOp module = jit.compile(adapter);
        if (collects) jit.collect();
        if (!isRight(module, adapter) || (previous && !isRight(previous, adapter - 1)))
            llvm::report_fatal_error("a variant has the wrong weights", false);
        previous = module;
        if (adapter % 10 == 0) jit.report(adapter);
    }
}
