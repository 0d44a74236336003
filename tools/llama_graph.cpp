// Prints the graph that llama.cpp builds for each pass over a model, and computes none of it.
// So the weights are never read, and the file may be a header followed by a hole.
//
// llama_graph FILE CONTEXT UBATCH FLASH_ATTN CACHE_TYPE SEQUENCES DEPTH RESTORE TOKENS...
// DEPTH tokens are fed first, unprinted. With RESTORE, their state is saved and read back, as llama-bench does it.
// Each TOKENS is one call of llama_decode, with so many for every sequence, and logits for the last of each.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

// llama.cpp would have the kernel read the whole file ahead, which for a hole means zeroing that much memory.
extern "C" void * mmap(void * address, size_t length, int protection, int flags, int file, off_t offset) {
    return (void *) syscall(SYS_mmap, address, length, protection, flags & ~MAP_POPULATE, file, offset);
}

extern "C" int posix_madvise(void *, size_t, int) {
    return 0;
}

static void print_tensor(const ggml_tensor * tensor) {
    printf("{\"name\": \"%s\", \"type\": \"%s\", \"ne\": [%ld, %ld, %ld, %ld]}", tensor->name,
           ggml_type_name(tensor->type), tensor->ne[0], tensor->ne[1], tensor->ne[2], tensor->ne[3]);
}

static bool is_printing = false;

static bool print_and_skip(ggml_tensor * node, bool, void *) {
    if (is_printing && (node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
        printf("{\"op\": \"%s\", \"tensors\": [", ggml_op_desc(node));
        print_tensor(node);
        for (int source = 0; source < GGML_MAX_SRC; source++) {
            printf(", ");
            node->src[source] ? print_tensor(node->src[source]) : (void) printf("null");
        }
        const float * parameters = (const float *) node->op_params;
        const bool is_attention = node->op == GGML_OP_FLASH_ATTN_EXT;
        printf("], \"max_bias\": %g, \"softcap\": %g}\n", is_attention ? parameters[1] : 0, is_attention ? parameters[2] : 0);
    }
    node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    return false;
}

static ggml_type type_named(const std::string & name) {
    int type = 0;
    while (!ggml_type_name((ggml_type) type) || name != ggml_type_name((ggml_type) type)) {
        type++;
    }
    return (ggml_type) type;
}

static void feed(llama_context * context, int sequences, int position, int tokens) {
    llama_batch batch = llama_batch_init(tokens * sequences, 0, 1);
    for (int sequence = 0; sequence < sequences; sequence++) {
        for (int token = 0; token < tokens; token++) {
            const int place = batch.n_tokens++;
            batch.token[place] = 1;
            batch.pos[place] = position + token;
            batch.n_seq_id[place] = 1;
            batch.seq_id[place][0] = sequence;
            batch.logits[place] = token == tokens - 1;
        }
    }
    if (llama_decode(context, batch)) {
        exit(1);
    }
}

static void save_and_restore(llama_context * context) {
    std::vector<uint8_t> state(llama_state_seq_get_size(context, 0));
    llama_state_seq_get_data(context, state.data(), state.size(), 0);
    llama_memory_clear(llama_get_memory(context), false);
    if (!llama_state_seq_set_data(context, state.data(), state.size(), 0)) {
        exit(1);
    }
}

int main(int count, char ** arguments) {
    setenv("LLAMA_GRAPH_REUSE_DISABLE", "1", 1);  // a graph that was skipped once would stay so
    llama_backend_init();
    llama_model_params of_model = llama_model_default_params();
    of_model.use_extra_bufts = false;
    of_model.load_mode = LLAMA_LOAD_MODE_MMAP;
    llama_model * model = llama_model_load_from_file(arguments[1], of_model);
    if (!model) {
        return 1;
    }

    const int sequences = atoi(arguments[6]);
    llama_context_params options = llama_context_default_params();
    options.n_ctx = atoi(arguments[2]) * sequences;
    options.n_ubatch = atoi(arguments[3]);
    options.flash_attn_type = atoi(arguments[4]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.type_k = options.type_v = type_named(arguments[5]);
    options.n_seq_max = sequences;
    options.n_threads = options.n_threads_batch = 1;
    options.swa_full = false;  // as in llama-bench and llama-server
    options.cb_eval = print_and_skip;
    llama_context * context = llama_init_from_model(model, options);
    if (!context) {
        return 1;
    }
    size_t cache = 0, compute = 0;
    for (const auto & [buffer, sizes] : llama_get_memory_breakdown(context)) {
        cache += sizes.context;
        compute += sizes.compute;
    }
    printf("{\"cache\": %zu, \"compute\": %zu, \"size\": %lu, \"parameters\": %lu}\n", cache, compute,
           llama_model_size(model), llama_model_n_params(model));

    const int depth = atoi(arguments[7]);
    const int batch = llama_n_batch(context) / sequences;
    for (int position = 0; position < depth; position += batch) {
        feed(context, sequences, position, std::min(batch, depth - position));
    }
    if (atoi(arguments[8])) {
        save_and_restore(context);
    }
    is_printing = true;
    int position = depth;
    for (int call = 9; call < count; call++) {
        printf("{\"call\": %d}\n", call - 9);
        feed(context, sequences, position, atoi(arguments[call]));
        position += atoi(arguments[call]);
    }
}
