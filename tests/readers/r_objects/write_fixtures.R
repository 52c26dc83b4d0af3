# Writes the simulated R fixtures of this directory. Run it here, once with each set of packages:
#   SeuratObject 5:                              Rscript write_fixtures.R seurat5
#   SeuratObject 4 and SingleCellExperiment:     Rscript write_fixtures.R seurat4 bioconductor
# VisiumV1, VisiumV2 (Seurat) and SpatialExperiment are declared here with the slots that the reader uses.
suppressPackageStartupMessages({
  library(methods)
  library(Matrix)
  library(SeuratObject)
})
targets <- commandArgs(trailingOnly = TRUE)

set.seed(1)
genes <- sprintf("Gene%02d", 1:30)
types <- c("B cell", "L2/3 IT", "T\u03b3\u03b4")
profiles <- matrix(rgamma(90, 0.5), 30, dimnames = list(genes, types))
labels <- rep(types, 30)
cells <- matrix(rpois(2700, 20 * profiles[, labels]), 30, dimnames = list(genes, sprintf("cell%02d", 1:90)))
spots <- matrix(rpois(1080, 30 * profiles %*% matrix(runif(108), 3)), 30, dimnames = list(genes, sprintf("spot%02d", 1:36)))
positions <- data.frame(x = 100 + 10 * (0:35 %% 6), y = 500 + 10 * (0:35 %/% 6), row.names = colnames(spots))
layers <- data.frame(layer = rep(c("upper", "lower"), each = 18), row.names = colnames(spots))
annotations <- data.frame(
  cell_type = factor(labels), lineage = ifelse(labels == "L2/3 IT", "neural", "immune"),
  is_doublet = c(NA, rep(FALSE, 89)), row.names = colnames(cells)
)
write.csv(cbind(as.data.frame(t(spots)), positions, layers), "slide.csv")
write.csv(cbind(as.data.frame(t(cells)), annotations[1:2]), "reference.csv", fileEncoding = "UTF-8")

to_sparse <- function(counts) as(counts * 1, "CsparseMatrix")
log_normalize <- function(counts) to_sparse(log1p(t(t(counts) / colSums(counts)) * 1e4))
create_slide <- function() CreateSeuratObject(to_sparse(spots), assay = "Spatial", meta.data = layers)
create_fov <- function(frame) CreateFOV(frame, type = "centroids", assay = "Spatial")

if ("seurat5" %in% targets) {
  setClass("VisiumV2", contains = "FOV", slots = c(image = "array"))
  create_visium <- function(frame, orientation) {
    image <- new("VisiumV2", create_fov(frame), image = array(0.5, c(2, 2, 3)))
    image@coords_x_orientation <- orientation
    image
  }
  slide <- create_slide()
  slide@images$slice1 <- create_visium(positions[36:1, ], "horizontal")
  saveRDS(slide, "slide_seurat5.rds")
  slide@images$slice1 <- create_visium(setNames(positions[2:1], c("x", "y")), character())
  saveRDS(slide, "slide_seurat5_row_first.rds", compress = "bzip2")
  slide@images <- list(left = create_fov(positions[1:18, ]), right = create_fov(positions[19:36, ]), crop = create_fov(positions[1:4, ]))
  saveRDS(slide, "slide_two_images.rds")

  reference <- CreateSeuratObject(to_sparse(cells), meta.data = annotations)
  LayerData(reference, "data") <- log_normalize(cells)
  reference[["RNA"]] <- split(reference[["RNA"]], f = rep(c("a", "b"), 45))
  reference[["ADT"]] <- CreateAssay5Object(to_sparse(cells[1:3, ]))
  DefaultAssay(reference) <- "ADT"
  Idents(reference) <- "cell_type"
  reference@misc <- list(bytes = as.raw(1:3), closure = compiler::cmpfun(function(x) if (x) sum(x, 1) else "a"), base = .BaseNamespaceEnv, model = y ~ x)
  saveRDS(reference, "reference_seurat5_split.rds", compress = "xz")
  saveRDS(merge(CreateSeuratObject(to_sparse(cells[1:20, 1:45])), CreateSeuratObject(to_sparse(cells[30:11, 46:90]))), "merged_panels.rds")
  saveRDS(profiles, "signatures.rds", compress = FALSE)
}

if ("seurat4" %in% targets) {
  setClass("VisiumV1", contains = "SpatialImage", slots = c(coordinates = "data.frame"))
  slide <- create_slide()
  coordinates <- data.frame(tissue = 1L, row = 0L, col = 0L, imagerow = positions$y, imagecol = positions$x, row.names = colnames(spots))
  slide@images$slice1 <- new("VisiumV1", coordinates = coordinates, assay = "Spatial", key = "slice1_")
  reference <- CreateSeuratObject(to_sparse(cells), meta.data = annotations)
  reference <- SetAssayData(reference, "data", log_normalize(cells))
  save(slide, reference, genes, file = "workspace_seurat4.RData")
  reference@assays$RNA@counts <- new("matrix")
  saveRDS(reference, "reference_without_counts.rds", version = 2)
}

if ("bioconductor" %in% targets) {
  suppressPackageStartupMessages(library(SingleCellExperiment))
  reference <- SingleCellExperiment(
    list(logcounts = log_normalize(cells), counts = cells), colData = annotations, rowData = DataFrame(Symbol = genes)
  )
  rownames(reference) <- sprintf("ENSG%011d", 1:30)
  reference$cell_type <- Rle(reference$cell_type)
  saveRDS(reference, "reference_sce.rds")
  setClass("SpatialExperiment", contains = "SingleCellExperiment")
  slide <- SingleCellExperiment(list(counts = as(to_sparse(spots), "TsparseMatrix")), colData = cbind(layers, sample_id = "s1", in_tissue = TRUE))
  int_colData(slide)$spatialCoords <- cbind(pxl_row_in_fullres = positions$y, pxl_col_in_fullres = positions$x)
  saveRDS(new("SpatialExperiment", slide), "slide_spe.rds")
  assay(reference, "counts") <- DelayedArray::DelayedArray(assay(reference, "counts"))
  saveRDS(reference[, 1:6], "reference_delayed.rds")
}
