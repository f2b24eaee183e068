hours:
  0:
    caption: 1
kinds:
  caption:
    files:
    - inputs/photos/red.png
    output_tokens: 16
model: colours
p95_seconds: 10
