# meson setup build && meson compile -C build && build/app
project('app', 'cpp', 'cuda')

flags = ['-I' + meson.current_source_dir() / '../app/include', '-DOFFSET=1.0f']

converted = custom_target(
  input: '../app/scale.cu',
  output: 'scale.cu',
  depfile: 'scale.d',
  command: [find_program('halfconv'), '@INPUT@', flags, '--partial', '--strict',
            '--depfile', '@DEPFILE@', '--outputs', '@OUTPUT@'],
)

executable('app', '../app/main.cpp', converted, cuda_args: flags)
