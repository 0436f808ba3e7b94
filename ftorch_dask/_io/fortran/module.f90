$about
module $name
  use, intrinsic :: iso_c_binding, only: c_$real, c_int, c_int64_t, c_loc, c_ptr, c_signed_char
  implicit none
  private
  public :: ${name}_run, ${name}_self_test

  ! A flag that changes the size of this kind of real, such as -freal-4-real-8, stops the build.
  integer, parameter :: kind_phys = merge(c_$real, -1, storage_size(0.0_c_$real) == $bits)

  interface
    integer(c_int) function kernel_run(columns, places, seed, step, column, outside) &
        bind(c, name="${name}_kernel_$stamp")
      import :: c_int, c_int64_t, c_ptr, c_signed_char
      integer(c_int64_t), value :: columns, seed, step
      type(c_ptr), intent(in) :: places(*)
      integer(c_int64_t), intent(in) :: column(*)
      integer(c_signed_char), intent(out) :: outside(*)
    end function kernel_run

    integer(c_int) function kernel_self_test() bind(c, name="${name}_test_$stamp")
      import :: c_int
    end function kernel_self_test
  end interface

contains

  ! Each subroutine is recursive, so that no compiler flag makes threads share its variables.

$heading
$declarations
    integer :: n_columns, next_column
    type(c_ptr) :: element_places($places)

    errmsg = ""
    errflg = 0
    n_columns = size($first, 1)
$checks
    if (errflg /= 0 .or. n_columns == 0) return

    ! The kernel finds the strides from the addresses of neighbouring elements, so nothing is copied.
    next_column = min(2, n_columns)
$addresses
$call
  end subroutine ${name}_run

  ! Runs some stored columns, and sets errflg unless they give their offline results bit for bit.
  recursive subroutine ${name}_self_test(errmsg, errflg)
    character(len=*), intent(out) :: errmsg
    integer, intent(out) :: errflg

    errflg = kernel_self_test()
    call explain_status(errmsg, errflg)
  end subroutine ${name}_self_test

  recursive subroutine check_shape(found, wanted, described, errmsg, errflg)
    integer, intent(in) :: found(:), wanted(:)
    character(len=*), intent(in) :: described
    character(len=*), intent(inout) :: errmsg
    integer, intent(inout) :: errflg

    if (errflg /= 0 .or. all(found == wanted)) return
    errflg = 1
    errmsg = "$name: the shape must be " // described // &
             ", with as many columns as the first argument"
  end subroutine check_shape

  recursive subroutine run_columns(columns, places, errmsg, errflg, seed, step, column, outside)
    integer, intent(in) :: columns
    type(c_ptr), intent(in) :: places(:)
    character(len=*), intent(out) :: errmsg
    integer, intent(out) :: errflg
    integer, intent(in), optional :: seed, step, column(:)
    logical, intent(out), optional :: outside(:)
    integer(c_int64_t) :: labels(2)
    integer(c_int64_t), allocatable :: indices(:)
    integer(c_signed_char), allocatable :: flagged(:)

    labels = 0
    allocate (indices(columns), flagged(columns), stat=errflg)
    if (errflg /= 0) then
      errflg = 2
    else
      if (present(seed)) labels(:) = [seed, step]
      if (present(column)) indices(:) = column
      errflg = kernel_run(int(columns, c_int64_t), places, labels(1), labels(2), indices, flagged)
      if (present(outside) .and. errflg == 0) outside = flagged /= 0
    end if
    call explain_status(errmsg, errflg)
  end subroutine run_columns

  recursive subroutine explain_status(errmsg, errflg)
    character(len=*), intent(out) :: errmsg
    integer, intent(in) :: errflg

    select case (errflg)
    case (0)
      errmsg = ""
    case (2)
      errmsg = "$name: there is no memory for the work space"
    case (3)
      errmsg = "$name: an input is NaN, and the scheme has missing='raise'"
    case (4)
      errmsg = "$name: an index or an integer is out of range or not whole"
    case default
      errmsg = "$name: the stored columns do not give their offline results. " // &
               "Compile the C file with IEEE arithmetic."
    end select
  end subroutine explain_status

end module $name
