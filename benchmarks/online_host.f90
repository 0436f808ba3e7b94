! Times the first so many contenders, in turns, and prints the median microseconds of a call.
program online_host
  use, intrinsic :: iso_c_binding, only: c_double, c_int
  use, intrinsic :: iso_fortran_env, only: int64
  use scheme, only: scheme_run
  implicit none
  interface
    subroutine with_libtorch(columns, pitch, t, q, distance, results) bind(c)
      import :: c_double, c_int
      integer(c_int), value :: columns, pitch
      real(c_double) :: t(*), q(*), distance(*), results(*)
    end subroutine
  end interface
  integer, parameter :: rounds = 15, counts(3) = [1, 16, 128], edges(6) = [0, 30, 59, 88, 118, 148]
  character(*), parameter :: names(4) = ["generated", " libtorch", "   matmul", " OpenBLAS"]
  real(8) :: all_t(128, 30), all_q(128, 30), mean(61), std(61), out_mean(5), out_std(5), times(rounds, 4)
  real(8), allocatable :: t(:, :), q(:, :), distance(:), y(:, :), ours(:, :)
  real :: w1(61, 128), w2(128, 128), w3(128, 128), w4(128, 128), w5(128, 148), b(148, 5)
  integer :: contenders, n, i, c, round, calls(4), errflg
  character(80) :: errmsg

  call get_command_argument(1, errmsg)
  read (errmsg, *) contenders
  open (10, file="numbers", access="stream")
  read (10) all_t, all_q, mean, std, out_mean, out_std
  read (10) w1, b(:128, 1), w2, b(:128, 2), w3, b(:128, 3), w4, b(:128, 4), w5, b(:, 5)
  print "(a, 4(2x, a))", "columns", names(:contenders)
  do i = 1, size(counts)
    n = counts(i)
    t = all_t(:n, :)
    q = all_q(:n, :)
    distance = 0 * t(:, 1)
    y = spread(distance, 2, 148)
    do c = 1, contenders
      times(1, c) = microseconds(c, 10) ! TorchScript optimizes during its first calls
      calls(c) = 1 + int(1e4 / microseconds(c, 3))
      if (c == 1) ours = y
      if (maxval(abs(y - ours)) > 1e-4 * maxval(abs(ours))) error stop "the results differ"
    end do
    do round = 1, rounds
      times(round, :contenders) = [(microseconds(c, calls(c)), c = 1, contenders)]
    end do
    print "(i7, 4f11.1)", n, [(median(times(:, c)), c = 1, contenders)]
  end do

contains

  real(8) function microseconds(contender, calls)
    integer, intent(in) :: contender, calls
    integer(int64) :: start, finish, rate
    integer :: k

    call system_clock(start, rate)
    do k = 1, calls
      select case (contender)
      case (1)
        call scheme_run(t, q, distance, y(:, :30), y(:, 31:59), y(:, 60:88), y(:, 89:118), &
                        y(:, 119:), errmsg, errflg)
      case (2)
        call with_libtorch(n, n, t, q, distance, y)
      case default
        call by_hand(blas=contender == 4)
      end select
    end do
    call system_clock(finish)
    microseconds = 1d6 * (finish - start) / rate / calls
  end function

  real(8) function median(x)
    real(8), intent(in) :: x(:)
    integer :: k

    median = minval(x, [(2 * count(x <= x(k)) > size(x), k = 1, size(x))])
  end function

  subroutine by_hand(blas)
    logical, intent(in) :: blas
    real :: x(n, 61), h(n, 128), g(n, 128), z(n, 148)
    integer :: j, k

    do k = 1, 30
      x(:, k) = real((t(:, k) - mean(k)) / std(k))
      x(:, 30 + k) = real((q(:, k) - mean(30 + k)) / std(30 + k))
    end do
    x(:, 61) = real((distance - mean(61)) / std(61))
    call layer(x, w1, b(:, 1), h, 61, 128, 0.0, blas)
    call layer(h, w2, b(:, 2), g, 128, 128, 0.0, blas)
    call layer(g, w3, b(:, 3), h, 128, 128, 0.0, blas)
    call layer(h, w4, b(:, 4), g, 128, 128, 0.0, blas)
    call layer(g, w5, b(:, 5), z, 128, 148, -huge(0.0), blas)
    do j = 1, 5
      y(:, edges(j) + 1:edges(j + 1)) = z(:, edges(j) + 1:edges(j + 1)) * out_std(j) + out_mean(j)
    end do
  end subroutine

  subroutine layer(x, w, bias, h, inputs, outputs, least, blas)
    integer, intent(in) :: inputs, outputs
    real, intent(in) :: x(n, inputs), w(inputs, outputs), bias(outputs), least
    real, intent(out) :: h(n, outputs)
    logical, intent(in) :: blas
    external :: sgemm, sgemv
    integer :: k

    if (.not. blas) then
      h = matmul(x, w)
    else if (n == 1) then
      call sgemv("T", inputs, outputs, 1.0, w, inputs, x, 1, 0.0, h, 1)
    else
      call sgemm("N", "N", n, outputs, inputs, 1.0, x, n, w, inputs, 0.0, h, n)
    end if
    do k = 1, outputs
      h(:, k) = max(h(:, k) + bias(k), least)
    end do
  end subroutine

end program online_host
