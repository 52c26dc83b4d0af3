# A cohort under Make, one job per sample:
#   make -f configs/Makefile -j 2
#   make -f configs/Makefile -j 8 THREADS=4 CONFIG=study.yaml SHEET=samples.tsv DATA='atlas.h5ad slides/*' OUT=out
# Make tracks only the files named here. With `make -B`, spatialdeconv checks every input and reruns stale steps.
CONFIG_DIRECTORY := $(dir $(lastword $(MAKEFILE_LIST)))

SPATIALDECONV ?= spatialdeconv
CONFIG ?= $(CONFIG_DIRECTORY)cohort.yaml
SHEET ?= $(CONFIG_DIRECTORY)samples.tsv
DATA ?= $(CONFIG_DIRECTORY)../sample_data/*
OUT ?= out/cohort
THREADS ?= 1

# A failed sample does not stop the others.
MAKEFLAGS += --keep-going

# Sample names, from the first column of the sheet.
SAMPLES := $(shell tail -n +2 $(SHEET) | cut -f 1)
RUN = $(SPATIALDECONV) run -c $(CONFIG) -o $(OUT) --threads $(THREADS)

# All samples are up to date at this point, so this only writes the combined tables and index.html.
$(OUT)/run.json: $(SAMPLES:%=$(OUT)/%/residuals/run.json)
	$(RUN)

$(OUT)/%/residuals/run.json: $(CONFIG) $(SHEET) $(wildcard $(DATA))
	$(RUN) --sample $*
