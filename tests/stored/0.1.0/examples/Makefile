# Compare methods on a cohort: each patient is registered once, then fused by every method.
#   make -j4 TARGETS=targets ATLASES=atlases
# Both folders hold images/ and labels/, with NAME.nii.gz in each.
TARGETS ?= targets
ATLASES ?= atlases
METHODS ?= mv lwv jlf
FLAGS ?= --threads 1 --quiet

CASES := $(patsubst $(TARGETS)/images/%.nii.gz,%,$(wildcard $(TARGETS)/images/*.nii.gz))
RESULTS := $(foreach method,$(METHODS),$(CASES:%=results/$(method)/%.nii.gz))

comparison.csv: $(RESULTS)
	atlasfuse evaluate $(METHODS:%=results/%) $(TARGETS)/labels -o $@ $(FLAGS)

registered/%/atlases.csv: $(TARGETS)/images/%.nii.gz $(wildcard $(ATLASES)/*/*.nii.gz)
	atlasfuse register --target $< --atlases $(ATLASES) -o $(@D) $(FLAGS)

define fusion
results/$(1)/%.nii.gz: $(TARGETS)/images/%.nii.gz registered/%/atlases.csv
	atlasfuse fuse --target $$< --atlases registered/$$* --method $(1) -o $$@ $(FLAGS)
endef
$(foreach method,$(METHODS),$(eval $(call fusion,$(method))))

.PRECIOUS: registered/%/atlases.csv
