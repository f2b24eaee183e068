import torch

from triptych.imagegen.diffusers.speed.real_rope import rewrite_complex_products


def test_complex_rope_is_rewritten_in_real_numbers_with_the_same_result():
    def rope(x, rotations):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * rotations.unsqueeze(1)).flatten(3)

    graphs = []

    def backend(module, inputs):
        graphs.append(rewrite_complex_products(module))
        return graphs[0]

    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 5, 3, 8, generator=generator)
    rotations = torch.randn(5, 4, dtype=torch.complex64, generator=generator)
    torch.testing.assert_close(torch.compile(rope, backend=backend, fullgraph=True)(x, rotations), rope(x, rotations))
    assert "view_as_complex" not in graphs[0].code
