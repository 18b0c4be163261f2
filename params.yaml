# The workspace's settings, described in docs/commands.md. The first `lookout run` chooses a preset and writes out
# every default. After that, edit them here or with `lookout run --set key=value`.
preset: null
sources: {}
models: {}
