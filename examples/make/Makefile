# make && build/app
NVCC ?= nvcc
CPPFLAGS := -I../app/include -DOFFSET=1.0f

build/app: build/scale.cu ../app/main.cpp ../app/scale.h
	$(NVCC) $(NVCCFLAGS) $(CPPFLAGS) build/scale.cu ../app/main.cpp -o $@

build/scale.cu: ../app/scale.cu
	halfconv $< $(CPPFLAGS) --strict --depfile $@.d --outputs $@

-include build/scale.cu.d
