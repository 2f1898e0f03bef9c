# make && build/app
NVCC ?= nvcc
CPPFLAGS := -I../app/include -DOFFSET=1.0f

build/app: build/scale.cu ../app/main.cpp ../app/scale.h
	$(NVCC) $(NVCCFLAGS) $(CPPFLAGS) build/scale.cu ../app/main.cpp -o $@

build/scale.cu: ../app/scale.cu
	halfconv $< $(CPPFLAGS) --partial --strict --depfile $@.d --outputs $@

# Under --strict, a conversion that fails still writes its output.
.DELETE_ON_ERROR:

-include build/scale.cu.d
