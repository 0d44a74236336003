"""The all-HVX Hexagon backend of January 2026, before and after its dots learnt to reduce two rows at once.

The sums and dots follow ggml 7b5288ac and its parent, and the matmul's inner loop is a reconstruction. Vector
operations cost the same whether or not they could share a packet. A thread's eight queued DMA requests are assumed to
overlap their latencies, as the published decode rates require.
"""
