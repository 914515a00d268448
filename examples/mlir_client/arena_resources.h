// Joins an MLIRContext to an arena, so that constants can be freed while the context lives.
//
// A context never frees an attribute or a resource's entry. But an entry's blob can be replaced,
// so here each blob is a view of the arena, and the entry of a freed tensor is emptied and reused.
// Hence an attribute from this class is good only while a collected module has it.
#pragma once

#include <tensor_arena.h>

#include <map>

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/BuiltinDialect.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/DialectResourceBlobManager.h"

inline void check(tarena_status status) {
    if (status != TARENA_OK) llvm::report_fatal_error(tarena_last_error(), false);
}

class ArenaResources {
  public:
    ArenaResources(mlir::MLIRContext &context, tarena *arena) : context(context), arena(arena) {
    }

    // Equal tensors have one id, and so one resource.
    mlir::DenseResourceElementsAttr attribute(mlir::ShapedType type, tarena_id id) {
        auto entry = handles.find(id);
        if (entry == handles.end()) {
            entry = handles.emplace(id, takeEmptyHandle()).first;
            entry->second.getResource()->setBlob(view(id));
            ids[entry->second.getResource()] = id;
        }
        return mlir::DenseResourceElementsAttr::get(type, entry->second);
    }

    // Calls `visit` with the id of each of our resources in an operation, however deeply nested.
    void walk(mlir::Operation *root, llvm::function_ref<void(tarena_id)> visit) const {
        root->walk([&](mlir::Operation *op) {
            op->getAttrDictionary().walk([&](mlir::DenseResourceElementsAttr attribute) {
                if (tarena_id id = ids.lookup(attribute.getRawHandle().getResource())) visit(id);
            });
        });
    }

    // Frees every tensor that none of the modules has.
    void collect(llvm::ArrayRef<mlir::ModuleOp> modules) {
        auto trace = [&](tarena_roots *roots) {
            for (mlir::ModuleOp module : modules)
                walk(module, [&](tarena_id id) { tarena_keep(roots, id); });
            return 0;
        };
        auto call = [](void *user, tarena_roots *roots) {
            return (*static_cast<decltype(trace) *>(user))(roots);
        };
        check(tarena_gc_traced(arena, call, &trace));
        releaseFreed();
    }

    // Keeps the tensors that `attempt` makes only if it returns true.
    bool speculate(llvm::function_ref<bool()> attempt) {
        tarena_mark mark;
        check(tarena_checkpoint(arena, &mark));
        bool keep = attempt();
        check(keep ? tarena_commit(arena, mark) : tarena_rollback(arena, mark));
        if (!keep) releaseFreed();
        return keep;
    }

    size_t entryCount() const {
        return handles.size() + emptyHandles.size();
    }

  private:
    using Handle = mlir::DenseResourceElementsHandle;

    Handle takeEmptyHandle() {
        if (!emptyHandles.empty()) return emptyHandles.pop_back_val();
        return Handle::getManagerInterface(&context).insert("arena_" +
                                                            std::to_string(entryCount()));
    }

    mlir::AsmResourceBlob view(tarena_id id) {
        DLManagedTensorVersioned *view;
        check(tarena_view(arena, id, &view));
        const DLTensor &tensor = view->dl_tensor;
        size_t item = tensor.dtype.bits / 8;
        size_t count = tensor.ndim ? tensor.shape[0] * tensor.strides[0] : 1;
        return mlir::UnmanagedAsmResourceBlob::allocateWithAlign(
            {static_cast<const char *>(tensor.data), count * item}, item,
            [view](void *, size_t, size_t) { view->deleter(view); });
    }

    // A view keeps its bytes even after the tensor is freed, until the blob's deleter runs.
    void releaseFreed() {
        for (auto entry = handles.begin(); entry != handles.end();) {
            auto [id, handle] = *entry;
            if (tarena_is_live(arena, id)) {
                ++entry;
                continue;
            }
            handle.getResource()->setBlob({});
            ids.erase(handle.getResource());
            emptyHandles.push_back(handle);
            entry = handles.erase(entry);
        }
    }

    mlir::MLIRContext &context;
    tarena *arena;
    std::map<tarena_id, Handle> handles;
    llvm::DenseMap<const mlir::DialectResourceBlobManager::BlobEntry *, tarena_id> ids;
    llvm::SmallVector<Handle> emptyHandles;
};
