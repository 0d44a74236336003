// Prints llama.cpp's logits after each of some tokens: one line after the first `prompt` together, then one for each further token.
// Usage: llama_logits MODEL.gguf PROMPT_LENGTH TOKEN...
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int argc, char ** argv) {
    llama_backend_init();
    llama_model * model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context * context = llama_init_from_model(model, llama_context_default_params());
    const int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<llama_token> tokens;
    for (int i = 3; i < argc; i++) tokens.push_back(atoi(argv[i]));
    for (int first = 0, count = atoi(argv[2]); first < (int) tokens.size(); first += count, count = 1) {
        if (llama_decode(context, llama_batch_get_one(&tokens[first], count))) return 1;
        const float * logits = llama_get_logits_ith(context, -1);
        for (int word = 0; word < words; word++) printf("%.4f ", logits[word]);
        printf("\n");
    }
}
