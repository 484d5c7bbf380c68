"""SimpleITK's registration methods on one thread, with intensities windowed as atlasfuse does."""

import numpy as np
import SimpleITK as sitk

METHODS = ("SimpleITK affine", "SimpleITK affine + demons", "SimpleITK affine + B-spline")


def warped_labels(method, target, image, labels):
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    fixed, moving = windowed(target), windowed(image)
    centred = sitk.CenteredTransformInitializerFilter.GEOMETRY
    affine = sitk.CenteredTransformInitializer(fixed, moving, sitk.AffineTransform(3), centred)
    registration = pyramid(affine)
    registration.SetOptimizerAsRegularStepGradientDescent(2.0, 0.01, 100, gradientMagnitudeTolerance=1e-8)
    registration.SetOptimizerScalesFromPhysicalShift()
    registration.Execute(fixed, moving)
    transform = sitk.CompositeTransform(affine)
    moving = sitk.Resample(moving, fixed, affine, useNearestNeighborExtrapolator=True)
    if method.endswith("demons"):
        demons = sitk.DiffeomorphicDemonsRegistrationFilter()
        demons.SetNumberOfIterations(60)
        demons.SetStandardDeviations(1.0)
        field = demons.Execute(fixed, sitk.HistogramMatching(moving, fixed))
        transform.AddTransform(sitk.DisplacementFieldTransform(field))
    elif method.endswith("B-spline"):
        spline = sitk.BSplineTransformInitializer(fixed, [5, 5, 5])
        registration = pyramid(spline)
        registration.SetMetricSamplingStrategy(registration.RANDOM)
        registration.SetMetricSamplingPercentage(0.2, 1)
        registration.SetOptimizerAsLBFGSB(numberOfIterations=20)
        registration.Execute(fixed, moving)
        transform.AddTransform(spline)
    return sitk.Resample(sitk.ReadImage(labels, sitk.sitkUInt16), fixed, transform, sitk.sitkLabelLinear)


def pyramid(transform):
    registration = sitk.ImageRegistrationMethod()
    registration.SetInitialTransform(transform, inPlace=True)
    registration.SetMetricAsMattesMutualInformation(32)
    registration.SetInterpolator(sitk.sitkLinear)
    registration.SetShrinkFactorsPerLevel([2, 1])
    registration.SetSmoothingSigmasPerLevel([1, 0])
    registration.SmoothingSigmasAreSpecifiedInPhysicalUnitsOff()
    return registration


def windowed(path):
    image = sitk.ReadImage(path, sitk.sitkFloat32)
    values = sitk.GetArrayFromImage(image)
    hounsfield = (-1000, -200, 200, 1200), (0, 0.2, 0.65, 1)
    window = hounsfield if values.min() < -900 else (np.percentile(values, (0.5, 99.5)), (0, 1))
    result = sitk.GetImageFromArray(np.interp(values, *window).astype(np.float32))
    result.CopyInformation(image)
    return result
